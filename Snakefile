# gensweep: find the fastest way to generate text without hurting the output.
#
#     snakemake --cores 4 [--configfile my.yaml]
#
# There is no `configfile:` directive, since Snakemake would merge the default sweep into the user's.

from snakemake.utils import min_version

from gensweep.stages.require_answer import exit_unless_answered

min_version("9.27")


include: "workflow/rules/common.smk"
include: "workflow/rules/jobs.smk"


TARGET = plan_sweep()
if not (ON_NODE or IS_READ_ONLY) and Path(TARGET).exists():  # up to date, so no handler will run
    exit_unless_answered(Path(TARGET))


onsuccess:
    if not ON_NODE:
        complete_sweep(TARGET)
        exit_unless_answered(Path(TARGET))


onerror:
    if ON_CLUSTER and not ON_NODE:
        RELAY.flush_lines()
        FAILURES.resume_workflow(TARGET)
    if not ON_NODE:
        exit_unless_answered(Path(TARGET))


rule all:
    input:
        TARGET,
    localrule: True


include: "workflow/rules/sample_dataset.smk"
include: "workflow/rules/download_model.smk"
include: "workflow/rules/build_environment.smk"
include: "workflow/rules/prepare_model.smk"
include: "workflow/rules/encode_prompts.smk"
include: "workflow/rules/export_artifact.smk"
include: "workflow/rules/measure_quality.smk"
include: "workflow/rules/measure_speed.smk"
include: "workflow/rules/check_outputs.smk"
include: "workflow/rules/score_records.smk"
include: "workflow/rules/confirm_winners.smk"
include: "workflow/rules/aggregate.smk"
include: "workflow/rules/render_report.smk"
include: "workflow/rules/summarize.smk"
