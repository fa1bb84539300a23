# kubectl apply --kustomize deploy/kubernetes, once the secret exists. See docs/deployment.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: genq

resources: [redis.yaml, worker.yaml, gateway.yaml, exporter.yaml, autoscaling.yaml]

images:  # Set these to the names that you pushed.
  - {name: genq-cuda, newName: genq, newTag: cuda}
  - {name: genq-client, newName: genq, newTag: client}

configMapGenerator:
  - name: genq
    literals:  # The worker's variables can go here, except GENQ_NAME: the other services find the model by GENQ_MODEL.
      - GENQ_MODEL=Qwen/Qwen3-8B
      - GENQ_GRACE=25

# The autoscaler follows the model and the namespace above.
replacements:
  - source: {kind: ConfigMap, name: genq, fieldPath: data.GENQ_MODEL}
    targets:
      - select: {kind: ScaledObject}
        fieldPaths: [spec.triggers.0.metadata.valueLocation]
        options: {delimiter: '"', index: 1}
  - source: {kind: Service, name: genq-exporter, fieldPath: metadata.namespace}
    targets:
      - select: {kind: ScaledObject}
        fieldPaths: [spec.triggers.0.metadata.url]
        options: {delimiter: ., index: 1}
