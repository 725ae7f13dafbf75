"""Co-ASL (Marinov, Ghiassi, Younesian and Chen), in torch. `plan` alone imports no torch."""
