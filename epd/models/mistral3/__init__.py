"""Mistral Small 3.1 and 3.2, and Ministral 3: the Pixtral tower over a picture of any shape."""
