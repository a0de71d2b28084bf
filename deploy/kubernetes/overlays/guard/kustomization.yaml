apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: admission
resources:
  - ../../base
images:
  - {name: llm-admission, newName: llm-admission-guard}
configMapGenerator:
  - name: admission-settings
    behavior: merge
    literals:
      - ADMISSION_SAMPLER=none
      # The model that the engine serves. Only its config and tokenizer are fetched.
      - ADMISSION_MODEL=HuggingFaceTB/SmolLM2-135M-Instruct
