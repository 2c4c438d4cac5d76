"""The operations a model is made of, and the back ends that implement them."""
