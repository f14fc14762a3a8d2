"""Running a layer on a mesh. These modules wrap the layer of one device."""
