"""Network architectures and their stored description. No module here depends on ranks."""
