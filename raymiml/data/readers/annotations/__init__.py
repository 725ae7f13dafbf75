"""Picture labels from the exports of annotation tools, and from folders."""
