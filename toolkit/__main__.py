import sys

from toolkit.cli import main
from toolkit.paths import import_path

sys.path[:] = import_path()
main()
