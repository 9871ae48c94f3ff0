"""The control plane: how ranks and launchers find each other and learn who is gone."""
