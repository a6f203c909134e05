"""The things that the product is about, and pure functions of them."""
