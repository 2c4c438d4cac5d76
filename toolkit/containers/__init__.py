"""Images, registries, bundles and service files. The `docker` library loads only when an engine is needed."""
