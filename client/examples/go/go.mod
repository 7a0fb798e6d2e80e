// The protos ask to be imported as quantd/v1, which this name makes the folder v1.
module quantd

go 1.23

require (
	google.golang.org/grpc v1.64.0
	google.golang.org/protobuf v1.36.5
)
