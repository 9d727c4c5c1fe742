"""The .tflite format and its two runtimes."""
