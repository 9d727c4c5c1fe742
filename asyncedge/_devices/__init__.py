"""Finding the devices that work, and choosing among them."""
