from ds_accel._cli import main

raise SystemExit(main())
