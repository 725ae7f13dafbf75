"""Pictures become features, through a timm backbone."""
