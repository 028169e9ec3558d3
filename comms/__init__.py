"""Communication between the mesh's processes."""
