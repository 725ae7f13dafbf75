"""Picture labels from object annotations: COCO, PASCAL VOC and YOLO."""
