apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: costtables.draftline.dev
spec:
  group: draftline.dev
  scope: Namespaced
  names:
    kind: CostTable
    plural: costtables
    singular: costtable
    categories: [draftline]
  versions:
    - name: v1alpha1
      served: true
      storage: true
      subresources:
        status: {}
      additionalPrinterColumns:
        - {name: Model, type: string, jsonPath: .spec.model}
        - {name: Role, type: string, jsonPath: .spec.role}
        - {name: Node type, type: string, jsonPath: .spec.nodeType.value}
        - {name: Status, type: string, jsonPath: '.status.conditions[?(@.type=="Ready")].reason'}
        - {name: Lanes, type: integer, jsonPath: .status.lanes}
        - {name: Measured, type: date, jsonPath: .status.measuredAt}
        - {name: Device, type: string, jsonPath: .status.device, priority: 1}
        - {name: Message, type: string, jsonPath: '.status.conditions[?(@.type=="Ready")].message', priority: 1}
      schema:
        openAPIV3Schema:
          description: >-
            Measured step times for one model, role and type of node. The operator makes these. Make one yourself,
            with spec.tables, to supply a table that was measured elsewhere.
          type: object
          required: [spec]
          x-kubernetes-validations:
            - rule: self.metadata.name.size() <= 63
              message: Use a name of up to 63 characters.
          properties:
            apiVersion: {type: string}
            kind: {type: string}
            metadata: {type: object}
            spec:
              type: object
              required: [model, role]
              x-kubernetes-validations:
                - rule: has(self.tables) != has(self.recipe)
                  message: Set tables to the text of a file from `draftline profile`. Only the operator sets recipe.
                - rule: "!has(self.recipe) || has(self.nodeType)"
                  message: A table that is to be measured needs a nodeType.
              properties:
                model:
                  description: The name of a SpeculativeModel in this namespace.
                  type: string
                  maxLength: 63
                  pattern: '^[a-z]([-a-z0-9]*[a-z0-9])?$'
                role:
                  type: string
                  enum: [verifier, drafter]
                nodeType:
                  description: The nodes that it is for. In a supplied table, this spares them a Job.
                  type: object
                  required: [label, value]
                  properties:
                    label: {type: string}
                    value: {type: string}
                parallelism:
                  description: The number of devices that share the model.
                  type: integer
                  format: int32
                  default: 1
                  minimum: 1
                recipe:
                  description: A hash of all else that the times depend on, such as the image, model and engine.
                  type: string
                tables:
                  description: The text of a file from `draftline profile`.
                  type: string
                  maxLength: 262144
            status:
              type: object
              default: {observedGeneration: 0}
              properties:
                observedGeneration: {type: integer, format: int64}
                result:
                  description: What a Job wrote. The operator checks it, and moves it to tables.
                  type: object
                  required: [job, tables]
                  properties:
                    job: {type: string, maxLength: 63}
                    tables: {type: string, maxLength: 262144}
                tables:
                  description: The last good measurement, as a file for --cost-tables.
                  type: string
                  maxLength: 262144
                measuredAt: {type: string, format: date-time}
                device:
                  description: As the Job saw it.
                  type: string
                lanes:
                  description: How many lanes report that their selector uses this table.
                  type: integer
                  format: int32
                trigger:
                  description: Why a measurement is due. Absent if none is.
                  type: string
                  enum: [New, Annotation, Drift]
                annotations:
                  description: Hashes of the draftline.dev/profile annotations that have been acted on.
                  type: array
                  items: {type: string}
                run:
                  description: Counts the attempts, and is part of the Job's name.
                  type: integer
                  format: int32
                failure:
                  description: Of the last attempt.
                  type: object
                  required: [count, message, template, retryAt]
                  properties:
                    count: {type: integer, format: int32, minimum: 1}
                    message: {type: string}
                    template:
                      description: A hash of the pod that failed. A spec that changes it ends the wait.
                      type: string
                    retryAt: {type: string, format: date-time}
                conditions:
                  type: array
                  x-kubernetes-list-type: map
                  x-kubernetes-list-map-keys: [type]
                  items:
                    type: object
                    required: [type, status, reason, message, lastTransitionTime]
                    properties:
                      type: {type: string}
                      status: {type: string, enum: ["True", "False", Unknown]}
                      reason: {type: string}
                      message: {type: string}
                      observedGeneration: {type: integer, format: int64}
                      lastTransitionTime: {type: string, format: date-time}
