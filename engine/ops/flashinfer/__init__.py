"""The FlashInfer back end."""
