package main

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"strings"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/metadata"
	reflectionpb "google.golang.org/grpc/reflection/grpc_reflection_v1"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/types/descriptorpb"
)

// The two versions of the service have the same messages.
var reflectionMethods = []string{
	reflectionpb.ServerReflection_ServerReflectionInfo_FullMethodName,
	"/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo",
}

// reflect returns the services that the server has registered.
func (p *protoFlags) reflect(ctx context.Context) ([]protoreflect.ServiceDescriptor, error) {
	for _, header := range p.headers {
		name, value, found := strings.Cut(header, ":")
		if !found {
			return nil, usagef("-header must be name:value")
		}
		ctx = metadata.AppendToOutgoingContext(ctx, strings.TrimSpace(name), strings.TrimSpace(value))
	}
	conn, err := p.dial()
	if err != nil {
		return nil, err
	}
	defer conn.Close()
	ctx, cancel := context.WithTimeout(ctx, p.timeout)
	defer cancel()

	for _, method := range reflectionMethods {
		var services []protoreflect.ServiceDescriptor
		var r reflector
		if r.stream, err = conn.NewStream(ctx, &reflectionpb.ServerReflection_ServiceDesc.Streams[0], method); err == nil {
			services, err = r.services()
		}
		if err == nil {
			return services, nil
		}
		if status.Code(err) != codes.Unimplemented {
			return nil, fmt.Errorf("reflection at %s: %w", p.server, err)
		}
	}
	return nil, fmt.Errorf("%s has no reflection service; use -descriptors", p.server)
}

func (p *protoFlags) dial() (*grpc.ClientConn, error) {
	if err := p.check(); err != nil {
		return nil, err
	}
	transport := insecure.NewCredentials()
	if !p.plaintext {
		config := new(tls.Config)
		if err := p.loadTLSFiles(config); err != nil {
			return nil, err
		}
		transport = credentials.NewTLS(config)
	}
	conn, err := grpc.NewClient(strings.TrimSpace(p.server), grpc.WithTransportCredentials(transport))
	if err != nil {
		return nil, usagef("-server: %w", err)
	}
	return conn, nil
}

type (
	reflectionRequest  = reflectionpb.ServerReflectionRequest
	reflectionResponse = reflectionpb.ServerReflectionResponse
)

type reflector struct {
	stream grpc.ClientStream
	files  fileSet
}

func (r *reflector) services() (services []protoreflect.ServiceDescriptor, err error) {
	listing, err := r.ask(&reflectionRequest{MessageRequest: &reflectionpb.ServerReflectionRequest_ListServices{}})
	if err != nil {
		return nil, err
	}
	listed := listing.GetListServicesResponse().GetService()
	for _, service := range listed {
		bySymbol := &reflectionpb.ServerReflectionRequest_FileContainingSymbol{FileContainingSymbol: service.GetName()}
		if _, err := r.ask(&reflectionRequest{MessageRequest: bySymbol}); err != nil {
			return nil, fmt.Errorf("the service %s: %w", service.GetName(), err)
		}
	}
	registry, err := r.files.link(func(path string) error {
		byName := &reflectionpb.ServerReflectionRequest_FileByFilename{FileByFilename: path}
		if _, err := r.ask(&reflectionRequest{MessageRequest: byName}); err != nil {
			return fmt.Errorf("the import %s: %w", path, err)
		}
		return nil
	})
	if err != nil {
		return nil, err
	}
	for _, service := range listed {
		found, _ := registry.FindDescriptorByName(protoreflect.FullName(service.GetName()))
		descriptor, ok := found.(protoreflect.ServiceDescriptor)
		if !ok {
			return nil, fmt.Errorf("the service %s has no descriptor", service.GetName())
		}
		services = append(services, descriptor)
	}
	return services, nil
}

// ask also keeps any files in the response.
func (r *reflector) ask(request *reflectionRequest) (*reflectionResponse, error) {
	// After io.EOF, RecvMsg has the cause.
	if err := r.stream.SendMsg(request); err != nil && !errors.Is(err, io.EOF) {
		return nil, err
	}
	response := new(reflectionResponse)
	if err := r.stream.RecvMsg(response); err != nil {
		return nil, err
	}
	if refusal := response.GetErrorResponse(); refusal != nil {
		return nil, errors.New(refusal.GetErrorMessage())
	}
	for _, encoded := range response.GetFileDescriptorResponse().GetFileDescriptorProto() {
		file := new(descriptorpb.FileDescriptorProto)
		if err := proto.Unmarshal(encoded, file); err != nil {
			return nil, err
		}
		r.files.add(file)
	}
	return response, nil
}
