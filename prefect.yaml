# Deploys the five examples, and for one of them a nightly retraining, promote and rollback.
# The pool's workers must see this checkout:
#   prefect work-pool create tuneyard --type process
#   prefect --no-prompt deploy --all
#   prefect worker start --pool tuneyard
# For Docker and Kubernetes, use `tuneyard deploy`. See docs/deploying.md.
name: tuneyard

# The flows come from the installed package.
pull: []

push:
  - tuneyard.deployments.steps.create_automations: {}

definitions:
  recipe: &recipe
    parameters:
      recipe: "{{ file.recipe }}"
    # A run may then give a part of the recipe; the flow fills in the rest and checks the whole.
    enforce_parameter_schema: false
    work_pool:
      name: tuneyard
      job_variables:
        env:
          TUNEYARD_RECIPE_DIR: "{{ file.folder }}"
  release: &release
    parameters:
      folder: "{{ file.runs }}"
    work_pool:
      name: tuneyard
      work_queue_name: releases

# The automations that resume a crashed run look for the tag `tuneyard`.
deployments:
  - <<: *recipe
    name: triage
    entrypoint: tuneyard.flows.sft_flow
    tags: [tuneyard, sft, triage]
    build:
      - tuneyard.deployments.steps.read_recipe: {id: file, file: examples/sft/triage.yaml}

  - <<: *recipe
    name: replies
    entrypoint: tuneyard.flows.dpo_flow
    tags: [tuneyard, dpo, replies]
    build:
      - tuneyard.deployments.steps.read_recipe: {id: file, file: examples/dpo/replies.yaml}

  - <<: *recipe
    name: helpdesk
    entrypoint: tuneyard.flows.kto_flow
    tags: [tuneyard, kto, helpdesk]
    build:
      - tuneyard.deployments.steps.read_recipe: {id: file, file: examples/kto/helpdesk.yaml}

  - <<: *recipe
    name: subjects
    entrypoint: tuneyard.flows.grpo_flow
    tags: [tuneyard, grpo, subjects]
    build:
      - tuneyard.deployments.steps.read_recipe: {id: file, file: examples/grpo/subjects.yaml}

  - <<: *recipe
    name: subject-quality
    entrypoint: tuneyard.flows.reward_flow
    tags: [tuneyard, reward, subject-quality]
    build:
      - tuneyard.deployments.steps.read_recipe: {id: file, file: examples/reward/subject-quality.yaml}

  - <<: *recipe
    name: brief
    entrypoint: tuneyard.flows.distill_flow
    tags: [tuneyard, distill, brief]
    build:
      - tuneyard.deployments.steps.read_recipe: {id: file, file: examples/distill/brief.yaml}

  - <<: *recipe
    name: vectorizer
    entrypoint: tuneyard.flows.vlm_flow
    tags: [tuneyard, vlm, vectorizer]
    build:
      - tuneyard.deployments.steps.read_recipe: {id: file, file: examples/vlm/vectorizer.yaml}

  - <<: *recipe
    name: molecules
    entrypoint: tuneyard.flows.mlm_flow
    tags: [tuneyard, mlm, molecules]
    build:
      - tuneyard.deployments.steps.read_recipe: {id: file, file: examples/mlm/molecules.yaml}

  - <<: *recipe
    name: notes
    entrypoint: tuneyard.flows.speech_flow
    tags: [tuneyard, speech, notes]
    build:
      - tuneyard.deployments.steps.read_recipe: {id: file, file: examples/speech/notes.yaml}

  - <<: *recipe
    name: triage
    entrypoint: tuneyard.flows.retrain_flow
    tags: [tuneyard, sft, triage]
    schedules:
      - {slug: retrain, cron: "0 2 * * *", timezone: UTC}
    build:
      - tuneyard.deployments.steps.read_recipe: {id: file, file: examples/sft/triage.yaml}

  - <<: *recipe
    name: triage
    entrypoint: tuneyard.flows.sweep_flow
    tags: [tuneyard, sft, triage]
    build:
      - tuneyard.deployments.steps.read_recipe: {id: file, file: examples/sft/triage.yaml}

  # A run links to the promote and rollback deployments that have the name of its own.
  - <<: *release
    name: triage
    entrypoint: tuneyard.flows.promote_flow
    tags: [triage]
    build:
      - tuneyard.deployments.steps.read_recipe: {id: file, file: examples/sft/triage.yaml}

  - <<: *release
    name: triage
    entrypoint: tuneyard.flows.rollback_flow
    tags: [triage]
    build:
      - tuneyard.deployments.steps.read_recipe: {id: file, file: examples/sft/triage.yaml}
