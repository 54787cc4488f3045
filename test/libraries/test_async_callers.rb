# frozen_string_literal: true

require "json"
require "socket"
require_relative "guide"
require_relative "native_helper"

# Gems that call Sync or Async, with the guide's lines that send those calls to a native thread.
class TestAsyncCallers < NativeTest
  KINDS = ["threads", "light threads", "sliced fibers"].freeze

  def self.mended(name, kinds = KINDS, &)
    compare(name, kinds) do
      Guide.run("Call gems that use async")
      instance_exec(&)
    end
  end

  compare "without the lines Sync and Async fail", ["fibers"] do
    require "async"
    %i[Sync Async].each { |name| strand { assert_raises(NoMethodError) { send(name) { 1 } } }.join }
  end

  mended "a call returns its value, or raises its error" do
    strand do
      assert_equal(["label", 1], Sync(annotation: "label") { |task| [task.annotation, task.async { 1 }.wait] })
      assert_equal 2, Async(2) { |_task, number| number }.wait
      assert_silent { assert_raises(KeyError) { Kernel.Sync { {}.fetch(:key) } } }
      assert(Sync { |outer| Sync { |inner| inner.equal?(outer) } })
    end.join
  end

  mended "a caller with no scheduler stays on its thread", ["threads"] do
    assert_same(Thread.current, Sync { Thread.current })
  end

  mended "a timeout stops the block and its tasks" do
    ended = []
    strand do
      assert_raises(Timeout::Error) do
        Timeout.timeout(SHORT) { Sync { |task| task.async { sleep_noting(ended, :task) } && sleep_noting(ended, :block) } }
      end
      assert_equal %i[block task], ended.sort
    end.join
  end

  mended "a cancellation stops the block", ["fibers"] do
    ended = []
    meet = meeting(2)
    Fiber.group do |group|
      group.schedule { Sync { sleep_noting(ended, :block, &meet) } }
      meet.call
      group.cancel
    end
    assert_equal [:block], ended
  end

  mended "Faraday's requests overlap, and leave no connection open" do
    require "async/http/faraday"
    meet = meeting(5)
    closed = Thread::Queue.new
    url = mock do |socket|
      path = socket.gets("\r\n\r\n").split[1]
      meet.call
      respond(socket, path:)
      closed << socket.read
    end
    client = Faraday.new(url) { |faraday| faraday.adapter :async_http }
    assert_equal Array.new(5) { |index| %({"path":"/#{index}"}) }, strands(5) { |index| client.get("/#{index}").body }.map(&:value)
    assert_equal [""] * 5, Array.new(5) { closed.pop }
  end

  mended "OpenAI's realtime sessions overlap", ["sliced fibers"] do
    require "openai"
    meet = meeting(3)
    url = mock do |socket|
      head = socket.gets("\r\n\r\n")
      meet.call
      send_over_websocket(socket, head, type: "input_audio_buffer.cleared", event_id: head[/model=(\w+)/, 1])
    end
    client = OpenAI::Client.new(api_key: "test", base_url: url, max_retries: 0)
    events = strands(3) { |index| client.realtime.connect(model: "model#{index}") { |connection| connection.receive.event_id } }
    assert_equal %w[model0 model1 model2], events.map(&:value)
  end

  mended "ruby_llm's tools overlap", ["sliced fibers"] do
    require "ruby_llm"
    meet = meeting(2)
    tool = Class.new(RubyLLM::Tool) do
      def name = "shout"
      define_method(:execute) { |word:| meet.call.then { word.upcase } }
    end
    url = mock { |socket| chat_completions(socket) }
    RubyLLM.configure do |config|
      config.ollama_api_base = url
      config.tool_concurrency = :fibers
    end
    chat = RubyLLM.chat(model: "test", provider: :ollama, assume_model_exists: true).with_tools(tool.new)
    assert_equal "ONE TWO", strand { chat.ask("Shout").content }.value
  end

  private

  def sleep_noting(ended, name)
    yield if block_given?
    sleep
  ensure
    ended << name
  end

  # Yields each connection, in a thread of its own. Returns the URL.
  def mock(&)
    listener = TCPServer.new("127.0.0.1", 0)
    Thread.new { loop { Thread.new(listener.accept, &) } }
    "http://127.0.0.1:#{listener.local_address.ip_port}"
  end

  def respond(socket, **fields)
    body = JSON.generate(fields)
    socket.write("HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nContent-Length: #{body.bytesize}\r\n\r\n#{body}")
  end

  # Accepts the upgrade, sends one short message, and closes when the client does.
  def send_over_websocket(socket, head, **fields)
    proof = Digest::SHA1.base64digest("#{head[/^sec-websocket-key: *(\S+)/i, 1]}258EAFA5-E914-47DA-95CA-C5AB0DC85B11")
    socket.write("HTTP/1.1 101 Switching Protocols\r\nConnection: upgrade\r\nUpgrade: websocket\r\nSec-WebSocket-Accept: #{proof}\r\n\r\n")
    text = JSON.generate(fields)
    socket.write([0x81, text.bytesize, text].pack("CCa*"))
    socket.write([0x88, 0].pack("CC")) if socket.read(1)
  end

  # Asks for two tool calls, and then answers with their results.
  def chat_completions(socket)
    while (head = socket.gets("\r\n\r\n"))
      messages = JSON.parse(socket.read(Integer(head[/^content-length: *(\d+)/i, 1]))).fetch("messages")
      results = messages.filter_map { |message| message["content"] if message["role"] == "tool" }
      calls = %w[one two].map { |word| { id: word, type: "function", function: { name: "shout", arguments: JSON.generate(word:) } } }
      respond(socket, choices: [{ message: { role: "assistant", **(results.empty? ? { tool_calls: calls } : { content: results.sort.join(" ") }) } }])
    end
  end
end
