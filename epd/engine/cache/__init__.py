"""The blocks that hold each sequence's KV and recurrent state. No tensors here."""
