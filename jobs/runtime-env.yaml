# For `ray job submit --working-dir . --runtime-env jobs/runtime-env.yaml`. The code travels with
# the job; the nodes must have the packages of jobs/requirements.txt.
excludes: [.git, .venv, benchmarks, docs, tests]
env_vars:
  PYTHONUNBUFFERED: "1"
  RAY_USAGE_STATS_ENABLED: "0"
