"""Files of token ids: Megatron's pairs, and the flat files of nanoGPT, llm.c, datatrove and NumPy."""
