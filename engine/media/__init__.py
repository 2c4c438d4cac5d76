"""Pictures and video: from what a caller sends to the pixels that a tower takes. No torch."""
