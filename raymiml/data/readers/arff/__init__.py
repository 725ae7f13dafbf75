"""Weka's ARFF files, as Mulan and MEKA write them."""
