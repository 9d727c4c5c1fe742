"""What goes in and out of a model: specs, conversion and buffers."""
