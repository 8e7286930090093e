"""A searchable index of images, and an HTTP service over a package."""
