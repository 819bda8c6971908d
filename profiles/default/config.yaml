# Snakemake applies this to every run, also beside --profile.

# A job's name is a digest of all that decides it, so only a missing output needs a rerun.
rerun-triggers: [mtime]
drop-metadata: true
# gensweep takes its own locks, which end with their process: nothing needs unlocking after a kill.
nolock: true
rerun-incomplete: true
# The default scheduler starts a solver process, which would run beside timed jobs.
scheduler: greedy
# Jobs print their own progress and errors. `--quiet host` shows each of Snakemake's jobs too.
logger: gensweep
quiet: [rules, progress, host]
