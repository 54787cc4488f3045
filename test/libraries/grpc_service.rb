# frozen_string_literal: true

# A gRPC service whose messages are plain strings. As a program it serves on threads, prints its port, and ends with its input.

require "grpc"

class EchoService
  include GRPC::GenericService

  self.marshal_class_method = self.unmarshal_class_method = :new
  self.service_name = "Echo"

  rpc :Echo, String, String
  rpc :Refuse, String, String
  rpc :Meet, String, String
  rpc :Ignore, String, String
  rpc :Spell, String, stream(String)
  rpc :Shout, stream(String), stream(String)

  def initialize
    @arrived, @everyone = Array.new(2) { Thread::Queue.new }
  end

  def echo(text, _call) = text
  def refuse(text, _call) = raise(GRPC::NotFound, text)
  def spell(text, _call) = text.each_char
  def shout(texts) = texts.lazy.map(&:upcase)

  # Answers "NAME/COUNT" once COUNT such calls are open.
  def meet(text, _call)
    (@arrived << true).size == Integer(File.basename(text)) ? @everyone.close : @everyone.pop
    text
  end

  def ignore(_text, _call)
    $stdout.write("ignored\n")
    sleep
  end
end

if $PROGRAM_NAME == __FILE__
  server = GRPC::RpcServer.new
  port = server.add_http2_port("127.0.0.1:0", :this_port_is_insecure)
  server.handle(EchoService)
  Thread.new { server.run }
  server.wait_till_running
  $stdout.sync = true
  puts port
  $stdin.read
  exit!(true)
end
