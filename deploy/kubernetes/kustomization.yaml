apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - settings.yaml
  - gateway.yaml
  - prefill.yaml
  - decode.yaml
images:
  # Set newName to where you have pushed the image.
  - name: despina
    newTag: 0.1.0
