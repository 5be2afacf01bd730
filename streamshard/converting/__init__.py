"""`convert`: from its options and inputs to the work that `writing` carries out."""
