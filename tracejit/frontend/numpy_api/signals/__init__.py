"""The derivatives of filters, interpolation and transforms, which are linear in a signal or an image."""
