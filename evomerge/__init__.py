"""Search for the best weight merge of fine-tuned speech recognisers."""
