from .exporting import export_c as export_c
from .loading import load_c as load_c
