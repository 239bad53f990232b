"""An engine's figures, worked out from a model's config and a GPU's rated figures."""
