"""What a training loop uses: the Dataset, the Loader, transforms and collectives."""
