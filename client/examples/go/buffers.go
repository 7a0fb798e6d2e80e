// Tensors that are too big for one message.

package main

import (
	"context"
	"io"
	"time"

	pb "quantd/v1"
)

const chunkBytes = 1 << 20

// upload copies data into a new buffer, which the caller releases.
func upload(ctx context.Context, client pb.QuantServiceClient, data []byte) (*pb.BufferSlice, error) {
	created, err := client.CreateBuffer(ctx, &pb.CreateBufferRequest{SizeBytes: uint64(len(data))})
	if err != nil {
		return nil, err
	}
	buffer := &pb.BufferSlice{Id: created.Id}
	if err := write(ctx, client, buffer.Id, data); err != nil {
		release(ctx, client, buffer)
		return nil, err
	}
	return buffer, nil
}

func write(ctx context.Context, client pb.QuantServiceClient, id string, data []byte) error {
	stream, err := client.WriteBuffer(ctx)
	if err != nil {
		return err
	}
	for offset := 0; offset < len(data); offset += chunkBytes {
		chunk := data[offset:min(offset+chunkBytes, len(data))]
		err := stream.Send(&pb.WriteBufferRequest{Id: id, Offset: uint64(offset), Data: chunk})
		if err == io.EOF {
			break // The stream has ended, and its reply says why.
		}
		if err != nil {
			return err
		}
	}
	_, err = stream.CloseAndRecv()
	return err
}

// download returns the size bytes of a reply's only tensor, and releases its buffer if it has one.
func download(ctx context.Context, client pb.QuantServiceClient, tensor *pb.Tensor, size int) ([]byte, error) {
	buffer := tensor.Buffer
	if buffer == nil {
		return tensor.Data, nil
	}
	defer release(ctx, client, buffer)
	stream, err := client.ReadBuffer(ctx,
		&pb.ReadBufferRequest{Id: buffer.Id, Offset: buffer.Offset, SizeBytes: uint64(size)})
	if err != nil {
		return nil, err
	}
	data := make([]byte, 0, size)
	for {
		chunk, err := stream.Recv()
		if err == io.EOF {
			return data, nil
		}
		if err != nil {
			return nil, err
		}
		data = append(data, chunk.Data...)
	}
}

// release deletes a buffer. If that fails, the buffer goes when its lease runs out.
func release(ctx context.Context, client pb.QuantServiceClient, buffer *pb.BufferSlice) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), 5*time.Second)
	defer cancel()
	_, _ = client.DeleteBuffer(ctx, &pb.DeleteBufferRequest{Id: buffer.Id})
}
