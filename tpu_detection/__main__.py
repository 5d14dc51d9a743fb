import sys

from tpu_detection.cli import main

sys.exit(main())
