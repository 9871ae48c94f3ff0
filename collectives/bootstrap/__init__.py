"""The bootstrap: how ranks and launchers find each other, form groups and learn who has exited."""
