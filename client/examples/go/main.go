// Calls quantd with stock gRPC and the code that protoc generates, as the proto's comments describe:
// first with a small matrix inside the message, then with one of 350 MB in buffers.
//
//	go generate && go mod tidy && go run . -server 127.0.0.1:50051
//
// If the daemon asks for a token, put it in QUANTD_CLIENT_TOKEN.
package main

//go:generate protoc -I ../../../proto --go_out=module=quantd:. --go-grpc_out=module=quantd:. quantd/v1/tensor.proto quantd/v1/quantized.proto quantd/v1/service.proto

import (
	"context"
	"encoding/binary"
	"flag"
	"fmt"
	"log"
	"math"
	"math/rand/v2"
	"os"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/metadata"

	pb "quantd/v1"
)

const inputs = 4096

func main() {
	server := flag.String("server", "127.0.0.1:50051", "a daemon, or a proxy in front of several")
	rows := flag.Int("rows", 21376, "of the large matrix, whose rows hold 4096 floats")
	flag.Parse()
	log.SetFlags(0)
	if *rows < 1 {
		log.Fatalf("-rows is %d; use 1 or more", *rows)
	}
	if err := run(*server, *rows); err != nil {
		log.Fatal(err)
	}
}

func run(server string, rows int) error {
	conn, err := grpc.NewClient(server, grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithUnaryInterceptor(unaryErrors), grpc.WithStreamInterceptor(streamErrors))
	if err != nil {
		return err
	}
	defer conn.Close()
	client := pb.NewQuantServiceClient(conn)

	ctx, cancel := context.WithTimeout(context.Background(), 10*time.Minute)
	defer cancel()
	if token := os.Getenv("QUANTD_CLIENT_TOKEN"); token != "" {
		ctx = metadata.AppendToOutgoingContext(ctx, "authorization", "Bearer "+token)
	}
	if err := smallCall(ctx, client); err != nil {
		return err
	}
	return largeMatrix(ctx, client, rows)
}

// smallCall multiplies by two rows of 4-bit codes, and needs no call before it.
func smallCall(ctx context.Context, client pb.QuantServiceClient) error {
	request := &pb.GemmRequest{
		X: &pb.Tensor{Shape: []int64{1, 4}, Floats: []float32{1, 2, 3, 4}},
		Matrix: &pb.GemmRequest_Quantized{Quantized: &pb.Quantized{
			Scheme: &pb.Scheme{Name: "w4a16"},
			Shape:  []int64{2, 4},
			Codes: &pb.Tensor{
				Dtype: pb.DataType_DATA_TYPE_UINT8,
				Shape: []int64{2, 2},
				Data:  []byte{0x99, 0x99, 0xa8, 0x68}, // Less 8, low nibble first: 1 1 1 1, 0 2 0 -2.
			},
			Scales: &pb.Tensor{Shape: []int64{2, 1}, Floats: []float32{0.5, 2}},
		}},
	}
	reply, err := operate(ctx, randomID(), func(ctx context.Context) (*pb.GemmResponse, error) {
		return client.Gemm(ctx, request)
	})
	if err != nil {
		return err
	}
	fmt.Println("small call: y =", reply.Y.Floats, "on", reply.Run.Device)
	return nil
}

// largeMatrix makes a weight of random numbers from -1 to 1, reads it back, and multiplies by it.
func largeMatrix(ctx context.Context, client pb.QuantServiceClient, rows int) error {
	w := make([]byte, rows*inputs*4)
	for i := 0; i < len(w); i += 4 {
		binary.LittleEndian.PutUint32(w[i:], math.Float32bits(2*rand.Float32()-1))
	}
	kept, err := quantizeAndKeep(ctx, client, w, rows)
	if err != nil {
		return err
	}
	fmt.Printf("sent %d MB: the daemon says that rounding moved a weight by at most %.6f\n",
		len(w)/1e6, kept.Results[0].Loss.MaxAbsError)

	// With its id as the route, calls go to the replica that has the weight in memory.
	id := kept.Weight.Id
	weight := &pb.WeightRef{Key: &pb.WeightRef_Id{Id: id}}
	defer operate(ctx, id, func(ctx context.Context) (*pb.DeleteWeightResponse, error) {
		return client.DeleteWeight(ctx, &pb.DeleteWeightRequest{Weight: weight})
	})

	rounded, err := operate(ctx, id, func(ctx context.Context) ([]byte, error) {
		reply, err := client.Dequantize(ctx, &pb.DequantizeRequest{
			Matrix: &pb.DequantizeRequest_Weight{Weight: weight},
			Dtype:  pb.DataType_DATA_TYPE_FLOAT32,
		})
		if err != nil {
			return nil, err
		}
		return download(ctx, client, reply.Tensor, len(w))
	})
	if err != nil {
		return err
	}
	moved := 0.0
	for i := range rows * inputs {
		moved = max(moved, math.Abs(floatAt(rounded, i)-floatAt(w, i)))
	}
	fmt.Printf("received %d MB: rounding moved a weight by at most %.6f\n", len(rounded)/1e6, moved)

	// The first row as x.
	x := &pb.Tensor{Dtype: pb.DataType_DATA_TYPE_FLOAT32, Shape: []int64{inputs}, Data: w[:inputs*4]}
	y, err := operate(ctx, id, func(ctx context.Context) ([]byte, error) {
		reply, err := client.Gemm(ctx, &pb.GemmRequest{X: x, Matrix: &pb.GemmRequest_Weight{Weight: weight}})
		if err != nil {
			return nil, err
		}
		return download(ctx, client, reply.Y, rows*4)
	})
	if err != nil {
		return err
	}
	off := 0.0
	for n := range rows {
		sum := 0.0
		for k := range inputs {
			sum += floatAt(w, k) * floatAt(rounded, n*inputs+k)
		}
		off = max(off, math.Abs(floatAt(y, n)-sum))
	}
	fmt.Printf("multiplied: %d outputs differ from the sums here by at most %.6f\n", rows, off)
	return nil
}

// quantizeAndKeep makes a W4A16 weight of the float32 matrix w.
func quantizeAndKeep(ctx context.Context, client pb.QuantServiceClient, w []byte, rows int) (*pb.QuantizeResponse, error) {
	// Every attempt has the same request id, so that at most one weight is made.
	keep := &pb.WeightOptions{RequestId: randomID()}
	return operate(ctx, randomID(), func(ctx context.Context) (*pb.QuantizeResponse, error) {
		buffer, err := upload(ctx, client, w)
		if err != nil {
			return nil, err
		}
		defer release(ctx, client, buffer)
		return client.Quantize(ctx, &pb.QuantizeRequest{
			Sources: []*pb.Tensor{{
				Dtype:  pb.DataType_DATA_TYPE_FLOAT32,
				Shape:  []int64{int64(rows), inputs},
				Buffer: buffer,
			}},
			Scheme: &pb.Scheme{Name: "w4a16", GroupSize: 128},
			Keep:   keep,
		})
	})
}

func floatAt(data []byte, index int) float64 {
	return float64(math.Float32frombits(binary.LittleEndian.Uint32(data[4*index:])))
}
