from fedrun.cli import main

raise SystemExit(main())
