# Shapeserve as a KServe runtime, and an example that uses it. KServe's storageUri is the source of
# the model: the pods share no state, so change the model there and not through the admin routes.
apiVersion: serving.kserve.io/v1alpha1
kind: ServingRuntime
metadata:
  name: shapeserve
spec:
  annotations:
    prometheus.kserve.io/port: "8080"
    prometheus.kserve.io/path: /metrics
  supportedModelFormats:
    # Only for services that name this runtime. KServe tries a namespace's runtimes before the
    # cluster's, so autoSelect would take over every ONNX service here that names none.
    - {name: onnx, version: "1", autoSelect: false}
  protocolVersions: [v2, grpc-v2]
  containers:
    - name: kserve-container
      image: shapeserve:0.1.0  # built from Dockerfile, and pushed to your registry
      command: [shapeserve, serve]
      # Flags win over variables, such as the SHAPESERVE_PORT that a Service of that name sets.
      args:
        - /mnt/models
        - --name={{.Name}}
        - --state-dir=/state
        - --no-sequence-ids  # needed with more than one pod; WebSockets keep state regardless
        - --host=0.0.0.0
        - --port=8080
        - --grpc-port=9000
        - --log-format=json
      resources:
        requests: {cpu: "2", memory: 2Gi}
        limits: {cpu: "2", memory: 2Gi}
      readinessProbe:  # KServe's default takes an open port for a loaded model
        httpGet: {path: /v2/health/ready, port: 8080}
        periodSeconds: 2
        timeoutSeconds: 5
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        readOnlyRootFilesystem: true
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}
        seccompProfile: {type: RuntimeDefault}
      volumeMounts:
        - {name: state, mountPath: /state}
        - {name: tmp, mountPath: /tmp}
  volumes:
    - {name: state, emptyDir: {}}
    - {name: tmp, emptyDir: {}}
---
apiVersion: serving.kserve.io/v1beta1
kind: InferenceService
metadata:
  name: digits
spec:
  predictor:
    minReplicas: 1
    maxReplicas: 4
    model:
      modelFormat: {name: onnx}
      runtime: shapeserve
      protocolVersion: v2
      storageUri: pvc://shapeserve-models/digits  # a folder with one model; KServe also takes s3://
