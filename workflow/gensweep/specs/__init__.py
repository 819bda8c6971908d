"""What planning hands to jobs. Paths named `entry` or after a stage are cache entries."""
