"""Reading model files, and mapping their names onto diffusers' modules."""
