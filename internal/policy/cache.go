package policy

import (
	"fmt"
	"strings"
	"sync"
	"sync/atomic"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/reflect/protoregistry"
)

// maxUnknown bounds how many names that no descriptor or setting explains are
// remembered, since a proxy or a stranger can make up any number.
const maxUnknown = 1024

// Cache compiles each method's policy once.
type Cache struct {
	Settings

	byMethod sync.Map // of *Policy
	unknown  atomic.Int64
	byKind   sync.Map // of *Policy, for the unknown methods past that bound
}

// kind is all that the policy of an unknown method depends on, but for its name.
type kind struct {
	request protoreflect.MessageDescriptor
	lookup  bool
}

// For returns the policy for a call. request is nil if it is not a message.
func (c *Cache) For(method string, request proto.Message) *Policy {
	var desc protoreflect.MessageDescriptor
	if request != nil {
		desc = request.ProtoReflect().Descriptor()
	}
	// Paths work only on the descriptor that they were compiled for.
	last, remembered := c.byMethod.Load(method)
	if remembered && (last.(*Policy).Request == desc || desc == nil) {
		return last.(*Policy)
	}
	src := Source{Method: method, Descriptor: findMethod(method, desc), Request: desc, Settings: c.Settings}
	if _, configured := c.Methods[method]; configured || remembered || src.Descriptor != nil || c.unknown.Add(1) <= maxUnknown {
		p := Compile(src)
		c.byMethod.Store(method, p)
		return p
	}
	k := kind{desc, standardLookups.MatchString(method)}
	shared, ok := c.byKind.Load(k)
	if !ok {
		shared, _ = c.byKind.LoadOrStore(k, Compile(src))
	}
	p := *shared.(*Policy)
	if p.Namespace == p.Method {
		p.Namespace = method
	}
	p.Method = method
	return &p
}

// Named returns the working policy of a method that is linked in or configured,
// by any name that [FullMethod] takes. It keeps nothing for a name that a stranger made up.
func (c *Cache) Named(name string) (*Policy, error) {
	method, err := FullMethod(name)
	if err != nil {
		return nil, err
	}
	if _, configured := c.Methods[method]; !configured && findMethod(method, nil) == nil {
		return nil, fmt.Errorf("the rules of %s are unknown: import its generated code or configure it", method)
	}
	p := c.For(method, nil)
	return p, p.Err
}

// findMethod looks among the linked files and, for a dynamic server, beside the request.
func findMethod(method string, request protoreflect.MessageDescriptor) protoreflect.MethodDescriptor {
	serviceName, name := splitMethod(method)
	found, _ := protoregistry.GlobalFiles.FindDescriptorByName(serviceName)
	service, _ := found.(protoreflect.ServiceDescriptor)
	if service == nil && request != nil && request.ParentFile() != nil && request.ParentFile().Package() == serviceName.Parent() {
		service = request.ParentFile().Services().ByName(serviceName.Name())
	}
	if service == nil {
		return nil
	}
	return service.Methods().ByName(name)
}

func splitMethod(method string) (service protoreflect.FullName, name protoreflect.Name) {
	before, after, _ := strings.Cut(strings.TrimPrefix(method, "/"), "/")
	return protoreflect.FullName(before), protoreflect.Name(after)
}

// FullMethod returns a method's name as gRPC has it, from that or from the
// forms that tools print: without the first slash, or with a dot for the second.
func FullMethod(name string) (string, error) {
	method := strings.TrimPrefix(strings.TrimSpace(name), "/")
	if service, short, ok := strings.CutLast(method, "."); ok && !strings.Contains(method, "/") {
		method = service + "/" + short
	}
	if method = "/" + method; !methodForm.MatchString(method) {
		return "", fmt.Errorf("%.100q is not a full method name such as /orders.v1.OrderService/CreateOrder", name)
	}
	serviceName, _ := splitMethod(method)
	if _, err := protoregistry.GlobalFiles.FindDescriptorByName(serviceName); err == nil && findMethod(method, nil) == nil {
		return "", fmt.Errorf("%s has no method for %.100q", serviceName, name)
	}
	return method, nil
}
