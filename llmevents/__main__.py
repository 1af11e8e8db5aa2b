import sys

from llmevents.cli import main

sys.exit(main())
