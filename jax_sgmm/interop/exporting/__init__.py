"""`export_experts`, which works on the host with NumPy, one expert at a time.

target.py      the layer in the folder, and whether the experts fit it
matrix.py      one expert's weight, in a form whose rows can be split and joined exactly
encoding.py    from such a matrix to the arrays of a checkpoint's form
export.py      runs these steps, and gives the arrays the folder's names and layout
"""
