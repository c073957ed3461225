from tercet.cli import main

raise SystemExit(main())
