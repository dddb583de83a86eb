package main

import (
	"slices"
	"strings"
	"testing"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/reflection"
	"google.golang.org/grpc/reflection/grpc_reflection_v1alpha"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protodesc"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/types/descriptorpb"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/internal/test/testpb"
	pb "github.com/idempotency/idempotency/proto/idempotency/v1"
)

// descriptorSet holds one file, without its imports.
func descriptorSet(t *testing.T, file protoreflect.FileDescriptor, edits ...func(*descriptorpb.FileDescriptorProto)) string {
	edited := protodesc.ToFileDescriptorProto(file)
	for _, edit := range edits {
		edit(edited)
	}
	data, err := proto.Marshal(&descriptorpb.FileDescriptorSet{File: []*descriptorpb.FileDescriptorProto{edited}})
	must(t, err)
	return string(data)
}

func reflectingServer(broken bool) *grpc.Server {
	server := grpc.NewServer()
	testpb.RegisterShopServer(server, shop{})
	if broken {
		testpb.RegisterBrokenServer(server, testpb.UnimplementedBrokenServer{})
	}
	reflection.Register(server)
	return server
}

func serveReflection(t *testing.T, broken bool) string { return serve(t, reflectingServer(broken)) }

func TestLintAgreesWithTheStartUpCheck(t *testing.T) {
	t.Parallel()
	server := reflectingServer(true)
	guarded, unguarded, checkErr := newGuard(t, idempotency.NewMemoryStore()).Check(t.Context(), server)
	c := cli{T: t, stdin: descriptorSet(t, testpb.File_test_testpb_test_proto)}

	reflected := c.runJSON[lintReport](exitFinding, "lint", "-plaintext", "-server", serve(t, server))
	if !slices.Equal(reflected.Guarded, guarded) || !slices.Equal(reflected.Unguarded, unguarded) || len(reflected.Faults) != len(testpb.Broken_ServiceDesc.Methods)+1 {
		t.Errorf("lint found %+v, and Check %q and %q", reflected, guarded, unguarded)
	}
	for _, fault := range reflected.Faults {
		if !strings.Contains(checkErr.Error(), fault) {
			t.Errorf("Check did not find %q", fault)
		}
	}
	if fromFile := c.runJSON[lintReport](exitFinding, "lint", "-descriptors", "-"); !slices.Equal(fromFile.Guarded, guarded) || !slices.Equal(fromFile.Faults, reflected.Faults) {
		t.Errorf("the descriptor set gave %+v, and reflection %+v", fromFile, reflected)
	}
}

func TestLintPassesSoundRules(t *testing.T) {
	t.Parallel()
	cli{T: t}.says(exitOK, "guarded "+guarded, "lint", "-plaintext", "-server", serveReflection(t, false))
}

func TestLintTellsReadsFromMethodsThatAreGuardedWhenKeyed(t *testing.T) {
	t.Parallel()
	const plain, read, locked = testpb.Shop_Plain_FullMethodName, testpb.Shop_Read_FullMethodName, testpb.Shop_Locked_FullMethodName
	c := cli{T: t, stdin: descriptorSet(t, testpb.File_test_testpb_test_proto, func(file *descriptorpb.FileDescriptorProto) {
		file.Service = file.Service[:1]
		// Plain gets the option google.api.http = {get: "/x"}.
		options := new(descriptorpb.MethodOptions)
		options.ProtoReflect().SetUnknown(protowire.AppendString(protowire.AppendTag(nil, 72295728, protowire.BytesType), "\x12\x02/x"))
		file.Service[0].Method[0].Options = options
	})}
	if r := c.runJSON[lintReport](exitOK, "lint", "-descriptors", "-"); !slices.Equal(r.Reads, []string{plain, read}) || !slices.Equal(r.GuardedWhenKeyed, []string{locked}) {
		t.Errorf("lint found %+v", r)
	}
	c.says(exitOK, "guarded when keyed "+locked+" read "+plain+" read "+read+" unguarded "+testpb.Shop_Disabled_FullMethodName, "lint", "-descriptors", "-")
}

func TestLintFindsASharedPrefixAndAMissingImport(t *testing.T) {
	t.Parallel()
	c := cli{T: t, stdin: descriptorSet(t, testpb.File_test_testpb_test_proto, func(file *descriptorpb.FileDescriptorProto) {
		file.Service = file.Service[:1]
		for _, method := range file.Service[0].Method {
			if method.GetName() == "Keyed" {
				method.Options = new(descriptorpb.MethodOptions)
				proto.SetExtension(method.Options, pb.E_Method, &pb.MethodRules{Prefix: "custom"})
			}
		}
	})}
	c.says(exitFinding, `shares the prefix "custom"`, "lint", "-descriptors", "-")

	c.stdin = descriptorSet(t, testpb.File_test_testpb_test_proto, func(file *descriptorpb.FileDescriptorProto) {
		file.Dependency = append(file.Dependency, "shop/money.proto")
	})
	c.says(exitUsage, "lacks the import shop/money.proto", "lint", "-descriptors", "-")
}

func TestLintOnOlderReflectionBehindAuthentication(t *testing.T) {
	t.Parallel()
	server := grpc.NewServer(grpc.StreamInterceptor(func(srv any, stream grpc.ServerStream, _ *grpc.StreamServerInfo, handler grpc.StreamHandler) error {
		if !slices.Contains(metadata.ValueFromIncomingContext(stream.Context(), "authorization"), "Bearer ci") {
			return status.Error(codes.Unauthenticated, "sign in")
		}
		return handler(srv, stream)
	}))
	testpb.RegisterShopServer(server, shop{})
	grpc_reflection_v1alpha.RegisterServerReflectionServer(server, reflection.NewServer(reflection.ServerOptions{Services: server}))
	c, addr := cli{T: t}, serve(t, server)
	c.says(exitOK, "guarded "+guarded, "lint", "-plaintext", "-server", addr, "-header", "Authorization: Bearer ci")
	c.says(exitTrouble, "sign in", "lint", "-plaintext", "-server", addr)
	c.says(exitTrouble, "handshake", "lint", "-server", addr)
	c.says(exitTrouble, "no reflection service", "lint", "-plaintext", "-server", serve(t, grpc.NewServer()))
}
