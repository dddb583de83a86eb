package main

import (
	"context"
	"flag"
	"fmt"
	"io"
	"os"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protodesc"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/reflect/protoregistry"
	"google.golang.org/protobuf/types/descriptorpb"

	"github.com/idempotency/idempotency/internal/policy"
)

// protoFlags say where the user's protos are. This program links none of them.
type protoFlags struct {
	*networkFlags
	stdin               io.Reader
	descriptors, server string
	plaintext           bool
	headers             []string
}

func declareProtos(flags *flag.FlagSet, env environment, network *networkFlags) *protoFlags {
	p := &protoFlags{networkFlags: network, stdin: env.stdin}
	flags.StringVar(&p.descriptors, "descriptors", "", "read rules from this `file` (- for standard input), made by buf build -o or protoc --include_imports -o")
	flags.StringVar(&p.server, "server", "", "read rules through the reflection service at this `host:port`")
	flags.BoolVar(&p.plaintext, "plaintext", false, "reach -server without TLS")
	repeated(flags, &p.headers, "header", "send this `name:value` to -server; may be repeated")
	return p
}

func (p *protoFlags) given() bool { return p.descriptors != "" || p.server != "" }

// policies compiles the rules of every method.
func (p *protoFlags) policies(ctx context.Context) (policies []*policy.Policy, err error) {
	var services []protoreflect.ServiceDescriptor
	switch {
	case (p.descriptors == "") == (p.server == ""):
		return nil, usagef("give either -descriptors or -server")
	case p.server != "":
		services, err = p.reflect(ctx)
	default:
		if services, err = p.read(); err != nil {
			err = usagef("-descriptors: %w", err)
		}
	}
	for _, service := range services {
		for i := range service.Methods().Len() {
			method := service.Methods().Get(i)
			name := fmt.Sprintf("/%s/%s", service.FullName(), method.Name())
			policies = append(policies, policy.Compile(policy.Source{Method: name, Descriptor: method}))
		}
	}
	if err == nil && len(policies) == 0 {
		err = usagef("the protos have no methods")
	}
	return policies, err
}

// policy returns the rules of a method that can have records.
func (p *protoFlags) policy(ctx context.Context, method string) (*policy.Policy, error) {
	policies, err := p.policies(ctx)
	if err != nil {
		return nil, err
	}
	for _, found := range policies {
		switch {
		case found.Method != method:
		case found.Err != nil:
			return nil, usageError{found.Err}
		case found.Never:
			return nil, usagef("by its proto, %s is never guarded", method)
		default:
			return found, nil
		}
	}
	return nil, usagef("the protos have no method %s", method)
}

func (p *protoFlags) read() ([]protoreflect.ServiceDescriptor, error) {
	var data []byte
	var err error
	if p.descriptors == "-" {
		data, err = io.ReadAll(p.stdin)
	} else {
		data, err = os.ReadFile(p.descriptors)
	}
	if err != nil {
		return nil, err
	}
	var set descriptorpb.FileDescriptorSet
	if proto.Unmarshal(data, &set) != nil {
		return nil, fmt.Errorf("%s is not a binary descriptor set; make one with buf build -o or protoc --include_imports -o", p.descriptors)
	}
	var files fileSet
	for _, file := range set.GetFile() {
		files.add(file)
	}
	registry, err := files.link(func(path string) error {
		linked, err := protoregistry.GlobalFiles.FindFileByPath(path)
		if err != nil {
			return fmt.Errorf("the set lacks the import %s; give protoc --include_imports", path)
		}
		files.add(protodesc.ToFileDescriptorProto(linked))
		return nil
	})
	if err != nil {
		return nil, err
	}
	var services []protoreflect.ServiceDescriptor
	for file := range registry.RangeFiles {
		for i := range file.Services().Len() {
			services = append(services, file.Services().Get(i))
		}
	}
	return services, nil
}

// fileSet gathers files. Of two with one path, the first counts.
type fileSet struct {
	files []*descriptorpb.FileDescriptorProto
	has   map[string]bool
}

func (s *fileSet) add(file *descriptorpb.FileDescriptorProto) {
	if s.has == nil {
		s.has = map[string]bool{}
	}
	if !s.has[file.GetName()] {
		s.files, s.has[file.GetName()] = append(s.files, file), true
	}
}

// link resolves the files, once fetch has added each import that they lack.
func (s *fileSet) link(fetch func(path string) error) (*protoregistry.Files, error) {
	for i := 0; i < len(s.files); i++ { // it grows
		for _, path := range s.files[i].GetDependency() {
			if s.has[path] {
				continue
			}
			if err := fetch(path); err != nil {
				return nil, err
			}
		}
	}
	return protodesc.NewFiles(&descriptorpb.FileDescriptorSet{File: s.files})
}
