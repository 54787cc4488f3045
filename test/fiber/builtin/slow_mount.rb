# frozen_string_literal: true

# Run by test_files.rb in a mount namespace. For each call on a FUSE file, prints
# its result and the requests during which no other thread could run.
require "socket"

# Serves one file of four bytes under any name. See fuse(4).
class StubFileSystem
  REQUESTS = { 1 => :lookup, 2 => :forget, 3 => :getattr, 4 => :setattr, 14 => :open, 15 => :read, 16 => :write, 18 => :release, 20 => :fsync,
               25 => :flush, 26 => :init, 32 => :lock, 33 => :lock, 36 => :interrupt, 42 => :forget }.freeze
  # Ruby itself calls fstat(2) and closes a file that it only read with the GVL held.
  WATCHED = %i[lookup open read write fsync lock].freeze

  def initialize(device, client)
    @device = device
    @client = client
    @patience = 5
  end

  def serve
    loop do
      request = @device.sysread(1 << 20)
      code, id, node = request.unpack("x4LQQ")
      kind = REQUESTS[code]
      next if %i[forget interrupt].include?(kind)

      watch(kind) if WATCHED.include?(kind)
      body = answer(kind, node, request[40..])
      @device.syswrite([16 + body.to_s.bytesize, body ? 0 : -Errno::ENOSYS::Errno, id].pack("LlQ") + body.to_s)
    end
  end

  private

  # One freeze is enough to fail, so later ones get less patience.
  def watch(kind)
    nil while @client.read_nonblock(99, exception: false).is_a?(String)
    @client.puts "ping"
    return if @client.wait_readable(@patience)

    @patience = 0.1
    @client.puts kind
  end

  def attributes(node) = [node, 4, node == 1 ? 0o40755 : 0o100644, 1].pack("QQx44LLx20")

  def answer(kind, node, body)
    case kind
    when :init then [7, 22, 0, 1 << 10, 4096].pack("L4x4L") # with flock
    when :lookup then [2].pack("Qx32") + attributes(2)
    when :getattr, :setattr then ("\0" * 16) + attributes(node)
    when :open then "\0" * 16
    when :read then "text".byteslice(*body.unpack("x8QL")).to_s
    when :write then [body.unpack1("x16L")].pack("Lx4")
    when :release, :fsync, :flush, :lock then ""
    end
  end
end

directory, mode = ARGV
device = File.open("/dev/fuse", "r+b")
system("mount", "-i", "-t", "fuse", "-o", "fd=3,rootmode=40000,user_id=0,group_id=0", "slow", directory, 3 => device, exception: true)
exit if mode == "probe"

near, far = UNIXSocket.pair
lifeline, holder = IO.pipe
fork do
  holder.close
  Thread.new { StubFileSystem.new(device, far).serve }
  lifeline.read
  exit!
end
device.close

frozen = []
Thread.new { near.each_line(chomp: true) { |line| line == "ping" ? near.puts : frozen << line } }
path = "#{directory}/file"
calls = {
  read: -> { File.read(path).size }, binread: -> { File.binread(path).size }, open: -> { File.open(path) { |file| file.gets.size } },
  pread: -> { File.open(path) { |file| file.pread(4, 0).size } }, write: -> { File.write(path, "text") },
  flock: -> { File.open(path) { |file| file.flock(File::LOCK_EX) } }, fsync: -> { File.open(path, "r+", &:fsync) },
  copy: -> { IO.pipe { |_, writer| IO.copy_stream(path, writer) } }
}
work = proc do
  calls.each do |name, call|
    frozen.clear
    result = call.call
    sleep 0.01
    puts "#{name}: #{result} #{frozen.uniq}"
  end
end
mode == "threads" ? Thread.new(&work).join : Fiber.set_scheduler(:builtin).fiber(&work)
