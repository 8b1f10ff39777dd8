# Independent servers on one state folder. Needs storage.yaml and the Secret shapeserve-keys;
# see docs/scaling.md.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: shapeserve
spec:  # no `replicas`: the autoscaler owns it
  selector:
    matchLabels: {app.kubernetes.io/name: shapeserve}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  template:
    metadata:
      labels: {app.kubernetes.io/name: shapeserve}
    spec:
      # Or the Service below would put SHAPESERVE_PORT=tcp://... in the environment.
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 35  # the preStop sleep, and --drain-seconds
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: shapeserve}
      containers:
        - name: shapeserve
          image: shapeserve:0.1.0  # built from Dockerfile, and pushed to your registry
          command: [shapeserve, serve]
          args:
            - /models  # or a URL, such as s3://BUCKET/PREFIX; then drop the models volume
            - --state-dir=/state
            - --sequence-ids  # all pods share that folder
            - --host=0.0.0.0
            - --port=8000
            - --grpc-port=8001
            - --log-format=json
          env:
            - name: SHAPESERVE_API_KEY
              valueFrom:
                secretKeyRef: {name: shapeserve-keys, key: api-key}
            - name: SHAPESERVE_ADMIN_KEY
              valueFrom:
                secretKeyRef: {name: shapeserve-keys, key: admin-key}
          envFrom:  # a URL's credentials, such as AWS_ACCESS_KEY_ID or HF_TOKEN
            - secretRef: {name: shapeserve-source, optional: true}
          ports:
            - {name: http, containerPort: 8000}
            - {name: grpc, containerPort: 8001}
          # Workers and threads are chosen from the limits; without them, from the whole node.
          resources:
            requests: {cpu: "2", memory: 2Gi}
            limits: {cpu: "2", memory: 2Gi}
          startupProbe:  # every model must load, so a rollout stops at a pod where one fails
            httpGet: {path: /v2/health/ready, port: http}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 300
          readinessProbe:  # later, one bad file must not take every pod out of service
            httpGet: {path: /health/ready, port: http}
            periodSeconds: 2
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /health/live, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          lifecycle:
            preStop:  # connections keep arriving until every node has heard that the pod is going
              exec: {command: [sleep, "5"]}
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: models, mountPath: /models, readOnly: true}
            - {name: state, mountPath: /state}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: models
          persistentVolumeClaim: {claimName: shapeserve-models}
        - name: state
          persistentVolumeClaim: {claimName: shapeserve-state}
        - name: tmp
          emptyDir: {}
---
apiVersion: v1
kind: Service
metadata:
  name: shapeserve
spec:
  selector: {app.kubernetes.io/name: shapeserve}
  ports:
    - {name: http, port: 8000, targetPort: http}
    - {name: grpc, port: 8001, targetPort: grpc, appProtocol: kubernetes.io/h2c}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: shapeserve
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: shapeserve}
  minReplicas: 2
  maxReplicas: 10
  metrics:
    - type: Resource
      resource:
        name: cpu
        target: {type: Utilization, averageUtilization: 70}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: shapeserve
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: shapeserve}
